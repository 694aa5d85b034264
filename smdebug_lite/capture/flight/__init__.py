"""The flight recorder, apart from any framework: vitals, their budget, and anomalies."""
