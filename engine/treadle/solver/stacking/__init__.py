"""Running an ensemble's members as one model whose tensors have a leading member axis.

`runner` is the way in. It asks `proof` for a stacked forward, which exists only if the members are
alike (`likeness`), their code has no side effects (`purity`), and a candidate (`program`, else
`mapped`) reproduces their outputs and gradients. `weights` holds the stacked tensors, and `watch`
notices when something that the proof relied on has changed. `program` is written by `rules` in
terms of `kernels`; `products` speeds up batches too large to stack.
"""
