"""Running a traced model with its matmuls replaced, on values of which some are packed."""
