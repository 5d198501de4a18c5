"""Rewrites the graph of one process's step into a graph for each replica. It knows no worker.

`docs/architecture.md` follows one small graph through these modules, in this order:

| module | job |
|---|---|
| `reading` | turns a traced function into a `Graph` (`graph`), which is plain data |
| `expansions`, `rewrites`, `draws` | replace fused ops, a few patterns, and stateful random ops |
| `shapes` | finds each tensor's shape, in terms of the sizes that are open (`sizes`) |
| `placement` | decides by `rules` which tensors are sharded, and which are partial sums |
| `lowering` | builds the replica's graph, with its slices (`shares`) and its sums |
| `schedule` | orders that graph, so that independent sums travel together |
| `emit` | turns it into TensorFlow's ops |
| `report` | says how much is divided, by the estimates of `costs` |
"""
