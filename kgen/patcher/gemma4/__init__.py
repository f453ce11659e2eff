"""The parts that only Gemma 4 has."""
