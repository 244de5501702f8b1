"""Who is calling and what they may do: keys, tokens, links, signed URLs and API rates."""
