"""Run results, and the HTML reports of runs, data checks, evaluations and monitoring."""
