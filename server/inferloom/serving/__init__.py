"""Where models come from, which are being served, and how their requests wait their turn. Knows no protocol."""
