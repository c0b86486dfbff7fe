"""Stubs for the protobuf package inferloom.v1, written by `make proto`."""
