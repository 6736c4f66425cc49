"""The command under mpirun. usage: [MPIEXEC=...] ranks.py MOEKIT cpu|cuda [unittest flags]"""

import csv
import os
import shutil
import subprocess
import unittest

from fixtures import DEVICE, HIDDEN, MOEKIT, Case, E, H, flat, load, main, save

ENVIRONMENT = os.environ | {
    "OMP_WAIT_POLICY": "passive",
    "MPIEXEC_TIMEOUT": "120",
    # Everything stays on this machine, where Open MPI also needs leave to crowd and to be root.
    "UCX_TLS": "self,sm",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


class Ranks(Case):
    def setUp(self):
        super().setUp()
        self.source, self.output = self.folder / "in", self.folder / "out"
        self.give(HIDDEN)
        files = ("--input", self.source, "--output", self.output)
        self.run_words = ("run", self.model, "--device", DEVICE, *files)

    def give(self, rows):
        save(self.source, {"hidden_states": ("BF16", [len(rows), H], flat(rows))})

    def launch(self, *commands, status=0, says=""):
        """One rank for each command."""
        words = flat([":", "-n", 1, *command] for command in commands)[1:]
        words = [ENVIRONMENT.get("MPIEXEC", "mpiexec"), *map(str, words)]
        done = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, timeout=150)
        self.assertEqual(done.returncode, status, f"{words}: {done.stdout} {done.stderr}")
        self.assertIn(says, done.stderr)
        return done

    def mpirun(self, ranks, *words, **how):
        return self.launch(*[(MOEKIT, *words)] * ranks, **how)

    def take_output(self):
        tensors = load(self.output)[1]
        self.output.unlink()
        return tensors

    def test_ranks_match_one_process(self):
        for ranks, flags in (
            (2, ""),
            (2, "-tp 2 -ep"),
            (4, "-ep"),
            (4, "--expert-placement 3,0/0,1,2"),
        ):
            with self.subTest(ranks=ranks, flags=flags):
                self.mpirun(ranks, *self.run_words, *flags.split())
                self.assert_output(self.take_output(), HIDDEN)

    def test_ranks_give_the_bits_of_shards_in_turn(self):
        self.moekit(*self.run_words, "-tp", 4, "--batch-invariant")
        in_turn = self.take_output()
        self.mpirun(4, *self.run_words, "--batch-invariant")
        self.assertEqual(self.take_output(), in_turn)

    def test_no_tokens_at_all(self):
        self.give([])
        self.mpirun(2, *self.run_words)
        self.assertEqual(self.take_output()["output"][1], [0, H])

    def bench(self, commands, *flags):
        path = self.folder / "rows.csv"
        words = (MOEKIT, "bench", self.model, "--device", DEVICE, "--csv", path, "--tokens", 600)
        done = self.launch(*[(*command, *words, *flags) for command in commands])
        with path.open(newline="") as file:
            (row,) = csv.DictReader(file)
        self.assertEqual(done.stdout.count(row["kernel"]), 1)
        self.assertTrue(0 < float(row["rel_err"]) < 0.01, row)
        self.assertEqual(float(row["experts_hit"]), E / len(commands))
        return done

    def test_bench(self):
        self.bench([()] * 4, "-ep")

    @unittest.skipIf(DEVICE == "cpu", "NCCL needs a GPU")
    def test_bench_on_nccl(self):
        """It takes two ranks on one GPU if they pose as two hosts."""
        hosts = [("env", f"NCCL_HOSTID=moekit-test-{rank}") for rank in range(2)]
        complaints = self.bench(hosts, "-ep").stderr
        if "not on the library path" in complaints:
            self.skipTest(complaints)
        self.assertNotIn("through host memory", complaints)

    def test_a_failure_on_one_rank_ends_all(self):
        usual, other = (MOEKIT, *self.run_words), self.folder / "other"
        save(other, {"hidden_states": ("BF16", [1, H], HIDDEN[0])})
        for flags, says in (
            (("--dtype", "float16"), "dtype is 1 on rank 0 and 2 on rank 1"),
            (("--input", other), "the number of tokens is 5 on rank 0 and 1 on rank 1"),
            (("--input", self.folder / "absent"), "cannot read"),
        ):
            with self.subTest(says):
                self.launch(usual, (*usual, *flags), status=1, says=says)
                self.assertFalse(self.output.exists())

    def test_the_launcher_and_the_flags_must_agree(self):
        self.mpirun(2, *self.run_words, "-tp", 4, status=2, says="the launcher started 2 ranks")

    def test_a_command_without_its_module_says_so(self):
        alone = shutil.copy(MOEKIT, self.folder)
        self.launch(*[(alone, *self.run_words)] * 2, status=1, says="has no MPI support")


if __name__ == "__main__":
    main()
