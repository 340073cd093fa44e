from runtime.cli import console

console()
