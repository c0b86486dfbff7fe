"""HTTP: the Open Inference Protocol's REST form, and the text calls that OpenAI's and Cohere's clients make."""
