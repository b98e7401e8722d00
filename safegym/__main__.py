from safegym.cli import console

console()
