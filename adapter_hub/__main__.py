from adapter_hub.cli import main

main()
