"""Tool-using LLM agents with the smallest bill and a budget that holds."""
