"""gRPC: messages to calls, errors to statuses, and who may do what."""
