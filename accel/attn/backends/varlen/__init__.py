"""For a vendor's kernel that takes sequences end to end, with their queries aligned at the end."""
