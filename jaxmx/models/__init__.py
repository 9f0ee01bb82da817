"""Running, quantizing and training whole models without editing them."""
