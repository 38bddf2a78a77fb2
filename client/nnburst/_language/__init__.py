"""What `language_model` builds. Only a worker imports it, and it uses only public nnburst."""
