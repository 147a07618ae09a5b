"""The writing pipeline: state, tree and tensors, rules, chunks, codec, container, commit."""
