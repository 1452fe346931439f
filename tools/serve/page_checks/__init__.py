"""The checks that check_page.py runs, and what they share. Each `check_` function is one."""
