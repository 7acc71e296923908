"""One HTML page from any results, which works offline. It needs no model, and knows no analysis by name."""

from isv_lens.report.page import REPORT, render, write_figures, write_page

__all__ = ["REPORT", "render", "write_figures", "write_page"]
