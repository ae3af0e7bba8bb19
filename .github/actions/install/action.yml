name: Install
description: A virtual environment with a CPU build of torch.
inputs:
  packages:
    description: Arguments for `uv pip install`.
    required: true
  python:
    description: The version of Python.
    default: "3.11"
  sandbox:
    description: Whether to install bubblewrap. Linux only.
    default: "false"
runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@v6
      with:
        python-version: ${{ inputs.python }}
        activate-environment: true
    - shell: bash
      env:
        PACKAGES: ${{ inputs.packages }}
      run: |
        set -f
        uv pip install --torch-backend cpu $PACKAGES
    # Ubuntu's runners withhold the user namespaces that bubblewrap needs.
    - if: inputs.sandbox == 'true'
      shell: bash
      run: |
        sudo apt-get update
        sudo apt-get install --yes bubblewrap
        sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
