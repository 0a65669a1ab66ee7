"""What is done with runs: tolerances, sweeps, reports, and reproducing the papers."""
