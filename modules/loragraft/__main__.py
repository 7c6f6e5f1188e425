from loragraft.cli.main import main

raise SystemExit(main())
