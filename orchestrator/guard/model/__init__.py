"""Which model requests may go to the provider, the most that each can cost, and what it did cost.

Money is a whole number of millionths of a US dollar.
"""
