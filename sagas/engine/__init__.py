"""The engine's transactions and the rules that they apply."""
