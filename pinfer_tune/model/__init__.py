"""What a model is: its layers, its weight types and its tokenizer."""
