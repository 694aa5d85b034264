"""What any adapter needs of torch itself: PyTorch's, and that of Keras on its torch backend."""
