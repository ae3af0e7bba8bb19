from rlkit.run_folder import RunFolder


def test_resuming_drops_only_later_steps_and_a_cut_line_from_an_edited_log(tmp_path):
    kept = '{"step": 1}\n# a note\n{"step": "2"}\n"step"\n{"loss": 1}\n'
    (tmp_path / "metrics.jsonl").write_text(kept + '{"step": 3}\n{"ste', "utf-8-sig", newline="\r\n")
    RunFolder(tmp_path).begin("", step=2, evaluated=2)
    assert (tmp_path / "metrics.jsonl").read_text("utf-8") == kept
