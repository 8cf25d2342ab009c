"""Other forms of attention: copied windows, jagged sequences, shards and SDPA calls."""
