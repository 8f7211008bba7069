"""The sections of a report, one for each question.

A section is a module whose functions turn a summary into paragraphs, which `wording.py` orders, and
a template of the same name with its plots and tables, which `page.html` includes.
"""
