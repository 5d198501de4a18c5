"""Rewrites the graph of one process's step into the graph that each replica runs.

It is a pure pass, and knows no worker. As in GSPMD and DTensor, each tensor gets a placement:
replicated, sharded, or a partial sum of which each replica has one *term*. A *piece* is one
micro-batch of one replica.

`docs/partitioner.md` follows one small graph through these modules, in this order:

| module | job |
|---|---|
| `graph_reader` | turns a traced function into a `Graph` (`graph`), which is plain data |
| `rewrites`, `random_ops` | replace fused ops, a few patterns, and stateful random ops |
| `shapes` | infers each tensor's shape, with symbolic `sizes` and `constant_folding` |
| `propagation` | decides by `rules` which tensors are sharded, and which are partial sums |
| `lowering` | builds the replica's graph for a `layout`, with the `resharding` that it needs |
| `schedule` | orders that graph, so that independent sums share a collective |
| `emit` | turns it into TensorFlow's ops |
| `report` | says how much is divided, by the estimates of `costs` |
"""
