from jaxmarl_ltl.cli import main

raise SystemExit(main())
