"""A model's metadata, configuration and statistics, as the protocol's messages."""

from collections.abc import Iterable

from inferloom.errors import UnsupportedError
from inferloom.serving import open_tensors
from inferloom.serving.entries import Entry
from inferloom.serving.interface import Port
from inferloom.serving.model import Model
from inferloom.serving.triton_folder import ONNX_BACKEND, ONNX_PLATFORM
from inferloom_client.v1 import open_inference_pb2 as messages


def metadata(model: Model, versions: Iterable[int]) -> messages.ModelMetadataResponse:
    def tensor(port: Port) -> messages.ModelMetadataResponse.TensorMetadata:
        try:
            datatype = open_tensors.datatype_of(port.dtype)
        except ValueError as error:
            raise UnsupportedError(f"{model.name}: tensor {port.name!r}: {error}") from None
        return messages.ModelMetadataResponse.TensorMetadata(name=port.name, datatype=datatype, shape=port.shape)

    return messages.ModelMetadataResponse(
        name=model.name,
        versions=map(str, versions),
        platform=ONNX_PLATFORM,
        inputs=map(tensor, model.interface.listed_inputs.values()),
        outputs=map(tensor, model.interface.outputs.values()),
    )


def configuration(model: Model) -> messages.ModelConfig:
    """The model's own, completed from the network."""
    interface, config = model.interface, messages.ModelConfig()
    config.CopyFrom(interface.config)
    config.name, config.platform, config.backend = model.name, ONNX_PLATFORM, ONNX_BACKEND
    config.max_batch_size = interface.max_batch_size
    for entries, ports in ((config.input, interface.listed_inputs), (config.output, interface.outputs)):
        listed = {entry.name: entry for entry in entries}
        for name, port in ports.items():
            entry = listed[name] if name in listed else entries.add(name=name)
            entry.data_type = open_tensors.config_type_of(port.dtype)
            entry.dims[:] = port.shape[interface.max_batch_size > 0 :]
            if isinstance(entry, messages.ModelInput):
                entry.optional = port.optional
    if interface.is_stateful or config.HasField("sequence_batching"):
        config.sequence_batching.max_sequence_idle_microseconds = round(min(interface.sequence_timeout, 1e9) * 1e6)
    else:
        config.dynamic_batching.SetInParent()
    return config


def statistics(entry: Entry) -> messages.ModelStatistics:
    """Reading inputs and writing outputs are not timed apart, and count as none."""

    def duration(count: int, seconds: float = 0) -> messages.StatisticDuration:
        return messages.StatisticDuration(count=count, ns=round(seconds * 1e9))

    totals = entry.metrics.totals()
    return messages.ModelStatistics(
        name=entry.name,
        version=str(entry.version),
        last_inference=round(totals.last_run * 1e3),
        inference_count=totals.succeeded,
        execution_count=totals.batches,
        inference_stats=messages.InferStatistics(
            success=duration(totals.succeeded, totals.request_seconds),
            fail=duration(totals.failed),
            queue=duration(totals.run, totals.queue_seconds),
            compute_input=duration(totals.run),
            compute_infer=duration(totals.run, totals.compute_seconds),
            compute_output=duration(totals.run),
        ),
    )
