# A slice of the suite on the Windows and ARM builds of Python, run from Debian or Ubuntu on x86-64.
# Those builds come from conda-forge, so `micromamba` must be on the PATH.

PLATFORMS := $(CURDIR)/.platforms
WINDOWS := $(PLATFORMS)/windows
ARM := $(PLATFORMS)/arm
FOREIGN_PACKAGES := pytensor pymc numba cloudpickle pytest mpmath hypothesis
PYTEST := -m pytest -p no:cacheprovider

# Each slice takes five to ten minutes. QEMU is the slower, and cannot start a process.
LOOPS := tests/backends/loops
NUMBA := tests/backends/numba
WINDOWS_TESTS := $(LOOPS) $(NUMBA) tests/ofg/test_aliasing.py tests/distributions/test_logprob.py \
	-k 'not other_processors'
ARM_TESTS := $(LOOPS)/test_elementary.py $(LOOPS)/test_launcher.py $(LOOPS)/test_vector_forms.py $(LOOPS)/test_streaming.py \
	$(NUMBA)/test_loops.py $(NUMBA)/test_regions.py $(NUMBA)/test_user_ops.py \
	$(NUMBA)/test_linalg.py $(NUMBA)/test_scans.py -m 'not slow' \
	-k 'elementary or launcher or forms or one_pass or reduction or repeated or vector_instr or in_the_loop or own_instance \
	or linalg or agrees_with_python or streaming'

.PHONY: test-windows test-arm

# $(call foreign_python, folder, conda's name for the platform, uv's name for it)
define foreign_python
	micromamba create --quiet --yes --prefix $1/python --platform $2 --channel conda-forge python=3.14
	$(BIN)/python -m pip install $(PINNED) uv
	$(BIN)/uv pip install $(PINNED) --python $(BIN)/python --python-platform $3 --python-version 3.14 \
		--target $1/site $(FOREIGN_PACKAGES)
endef

# NumPy needs Microsoft's C runtime, which comes with this Python, in place of Wine's.
WINE := WINEPREFIX=$(WINDOWS)/prefix WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=;winedbg.exe=d;ucrtbase=n,b' wine

/usr/bin/wine:
	$(if $(filter 0,$(shell id -u)),,sudo) apt-get install --yes --no-install-recommends wine wine64

$(WINDOWS)/ready: constraints.txt | $(BIN)/python /usr/bin/wine
	$(call foreign_python,$(WINDOWS),win-64,x86_64-pc-windows-msvc)
	rm -f $(WINDOWS)/python/DLLs/_wmi.pyd  # Wine 8 lacks a function that it imports
	$(BIN)/uv pip install --quiet --python $(BIN)/python --python-platform windows --target $(WINDOWS)/site \
		hypothesis==6.179.0  # the newest needs bcryptprimitives.dll, which Wine 8 lacks too
	$(WINE) winecfg -v win10
	@touch $@

$(ARM)/ready: constraints.txt | $(BIN)/python
	$(call foreign_python,$(ARM),linux-aarch64,aarch64-manylinux_2_28)
	cd $(ARM) && apt-get download qemu-user-static libc6-arm64-cross libgcc-s1-arm64-cross libstdc++6-arm64-cross
	cd $(ARM) && for package in *.deb; do dpkg-deb --extract $$package root && rm $$package; done
	@touch $@

# Python under Wine needs its standard streams to be pipes.
test-windows: SHELL := bash -o pipefail
test-windows: $(WINDOWS)/ready
	PYTHONPATH='Z:$(CURDIR);Z:$(WINDOWS)/site' $(WINE) $(WINDOWS)/python/python.exe $(PYTEST) $(WINDOWS_TESTS) </dev/null 2>&1 | cat

test-arm: $(ARM)/ready
	PYTHONPATH=$(CURDIR):$(ARM)/site $(ARM)/root/usr/bin/qemu-aarch64-static -cpu neoverse-n1 \
		-L $(ARM)/root/usr/aarch64-linux-gnu $(ARM)/python/bin/python3.14 $(PYTEST) $(ARM_TESTS)
