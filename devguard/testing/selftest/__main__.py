import sys

from devguard.testing.selftest import main

sys.exit(main())
