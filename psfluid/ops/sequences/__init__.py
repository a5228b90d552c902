"""Operators on LoD tensors. They work on the innermost sequences and keep the outer levels, unless they say not."""
