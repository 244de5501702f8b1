"""What every front end shares: who is calling, what they may do, and where a call goes."""
