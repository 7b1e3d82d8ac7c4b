import os, sys
try:
    os.path.exists(sys.argv[1]) or __import__("site").main()
    sys.path.insert(0, sys.argv[1])
    from claude_restarter.launch import main
    sys.path.append(sys.path.pop(0))
    main(*sys.argv[2:])
except Exception:
    exec(FALLBACK)
