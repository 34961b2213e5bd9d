"""What a commit can do. Each effect is one class here, and one function in the schema."""
