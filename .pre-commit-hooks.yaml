# Serial, because one run shares its work between the files and uses every core itself.
- id: devguard
  name: devguard
  description: Finds kernel launches that would run on the wrong GPU.
  entry: devguard check --force-exclude
  language: python
  language_version: python3.15
  types_or: [python, jupyter]
  require_serial: true

- id: devguard-fix
  name: devguard --fix
  description: Guards kernel launches that would run on the wrong GPU.
  entry: devguard check --fix --force-exclude
  language: python
  language_version: python3.15
  types_or: [python, jupyter]
  require_serial: true
