"""What all verbs share: recording an operation, and driving it to its end through failures."""
