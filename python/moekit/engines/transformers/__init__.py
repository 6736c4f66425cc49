"""The experts of a transformers model. `moekit.transformers` is the way in."""
