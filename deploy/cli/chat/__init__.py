"""`eyrie chat`: a conversation with a running server. It needs neither torch nor Ray."""
