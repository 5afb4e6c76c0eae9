"""Render evaluation results as tables, figures and a self-contained HTML page."""
