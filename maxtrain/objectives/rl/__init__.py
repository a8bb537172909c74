"""What reinforcement learning needs beside its loss: sampling completions, and rewarding them."""
