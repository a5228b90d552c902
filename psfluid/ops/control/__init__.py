"""Control flow: operators that run sub-blocks, tensor arrays, and the batching of sequences by time step."""
