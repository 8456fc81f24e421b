"""A table as one row of another, which Ray cannot cut.

When a worker dies, Ray runs its task again and skips as many blocks as had come out. It cuts blocks
by their bytes, and sampled text has another length each time, so rows near a cut would be lost or
repeated. A task that gives one row gives one block. This module loads without torch.
"""

import pyarrow as pa


def pack(table: pa.Table) -> pa.Table:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return pa.table({"rows": pa.array([sink.getvalue().to_pybytes()], pa.large_binary())})


def unpack(packed: pa.Table) -> pa.Table:
    return pa.concat_tables(
        pa.ipc.open_stream(each.as_buffer()).read_all() for each in packed["rows"]
    )
