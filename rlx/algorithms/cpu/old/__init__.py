"""The fast subclasses of SB3 algorithms, until the trainer uses agents."""  # OLD
