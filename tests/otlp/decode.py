"""Prints each span of some OTLP requests as a line of JSON, using the official protobuf classes."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Status


def values(pairs: Iterable[KeyValue]) -> dict[str, object]:
    return {pair.key: pair.value.ListFields()[0][1] for pair in pairs}


def spans(body: bytes) -> Iterator[dict[str, object]]:
    for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
        for scope in resource.scope_spans:
            for span in scope.spans:
                yield {
                    "name": span.name,
                    "trace": span.trace_id.hex(),
                    "id": span.span_id.hex(),
                    "parent": span.parent_span_id.hex(),
                    "links": [link.span_id.hex() for link in span.links],
                    "failed": span.status.code == Status.STATUS_CODE_ERROR,
                    "end": span.end_time_unix_nano,
                    **values(resource.resource.attributes),
                    **values(span.attributes),
                }


if __name__ == "__main__":
    for path in sys.argv[1:]:
        for decoded in spans(Path(path).read_bytes()):
            print(json.dumps(decoded))
