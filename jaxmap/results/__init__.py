"""What a `Result` computes and shows."""
