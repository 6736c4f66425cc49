"""moekit inside other engines, and what they share. Importing this imports none of them."""
