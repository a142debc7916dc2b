"""What is built on a fit: the evidence, empirical Bayes, and derivatives of the mode."""
