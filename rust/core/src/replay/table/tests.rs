use std::fmt::Write;

use super::error::TableError;
use super::read::{Table, TableOptions};

const TOKENS: usize = 20;
const LAYERS: usize = 3;

/// A routed expert: the `k`th of token `t` in layer `n` is `id`.
#[derive(Clone, Copy)]
struct Row {
    t: usize,
    n: usize,
    k: usize,
    id: i32,
    /// The token's other expert in that layer.
    other: i32,
}

/// Top-2 of 8, in token order.
fn routing() -> Vec<Row> {
    let mut random = fastrand::Rng::with_seed(1);
    let pair = |at: usize| {
        let first = random.i32(0..8);
        let ids = [first, (first + random.i32(1..8)) % 8];
        [0, 1].map(|k| Row { t: at / LAYERS, n: at % LAYERS, k, id: ids[k], other: ids[1 - k] })
    };
    (0..TOKENS * LAYERS).flat_map(pair).collect()
}

fn ids() -> Vec<i32> {
    routing().iter().map(|row| row.id).collect()
}

/// The rows in the order of `key`, each written by `line`. An empty line is left out.
fn sorted<K: Ord>(header: &str, key: fn(&Row) -> K, line: impl Fn(Row) -> String) -> String {
    let mut rows = routing();
    rows.sort_by_key(key);
    let lines = rows.into_iter().map(line).filter(|line| !line.is_empty());
    lines.fold(format!("{header}\n"), |text, line| text + &line + "\n")
}

fn long(header: &str, line: impl Fn(Row) -> String) -> String {
    sorted(header, |_| (), line)
}

fn wide(header: &str, line: impl Fn(Row) -> String) -> String {
    long(header, |row| if row.k == 0 { line(row) } else { String::new() })
}

fn plain(Row { t, n, id, .. }: Row) -> String {
    format!("{t},{n},{id}")
}

fn reference() -> String {
    long("token,layer,expert", plain)
}

fn read(text: &str, top_k: Option<usize>) -> Result<Table, TableError> {
    let options = TableOptions { top_k, ..TableOptions::default() };
    Table::read(text.as_bytes(), options).map(|table| table.expect("it has a header"))
}

/// It must have the routing, with or without the top-k. Returns its notices.
#[track_caller]
fn notices(text: &str) -> String {
    let [_, table] = [Some(2), None].map(|top_k| read(text, top_k).unwrap()).map(|table| {
        assert_eq!(
            (table.top_k, table.layers.len(), &table.experts),
            (2, LAYERS, &ids()),
            "{text}"
        );
        table
    });
    table.notices.join("; ")
}

#[track_caller]
fn same(text: &str) {
    assert_eq!(notices(text), "");
}

#[track_caller]
fn refused(text: &str, cause: &str) {
    let error = read(text, None).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn rows_may_be_in_any_order_that_their_labels_explain() {
    let header = "token,layer,expert";
    same(&sorted(header, |r| r.n, plain));
    same(&sorted(header, |r| TOKENS - r.t, plain));
    same(&sorted(header, |r| r.t.to_string(), plain));
    same(&sorted("token_id,layer,expert", |r| r.n, plain));
    same(&sorted("step,layer,expert", |r| (r.n, TOKENS - r.t), plain));
    let with_place = |Row { t, n, k, id, .. }| format!("{t},{n},{k},{id}");
    same(&sorted("token,layer,k,expert", |r| r.id, with_place));
    same(&sorted("token,layer,rank,expert", |r| r.k, with_place));
    same(&sorted(
        "token,layer,variable,expert",
        |r| r.k,
        |r| format!("{},{},e{},{}", r.t, r.n, r.k, r.id),
    ));
    same(&sorted(
        "request,token,layer,k,expert",
        |r| r.id,
        |r| format!("{},{}", r.t / 5, with_place(Row { t: r.t % 5, ..r })),
    ));

    let by_expert = read(&sorted(header, |r| r.id, plain), None).unwrap();
    let in_order = |ids: &[i32]| ids.chunks(2).map(|pair| pair[0].min(pair[1])).collect::<Vec<_>>();
    assert_eq!(in_order(&by_expert.experts), in_order(&ids()));
}

#[test]
fn a_columns_values_overrule_its_name() {
    same(&long("rank,token,layer,expert", |r| format!("0,{}", plain(r))));
    same(&long("k,token,layer,expert", |r| format!("2,{}", plain(r))));
    same(&long("slot,token,layer,expert", |r| format!("{},{}", r.id + 8 * r.n as i32, plain(r))));
    same(&long("rank,token,layer,expert", |r| format!("{},{}", r.id / 4, plain(r))));
    same(&sorted(
        "rank,token,layer,k,expert",
        |r| r.id / 4,
        |r| format!("{},{},{},{},{}", r.id / 4, r.t, r.n, r.k, r.id),
    ));
    same(&long("pos,token,layer,expert", |r| format!("{},{}", r.k, plain(r))));
    same(&long("token,pos,layer,expert", |r| format!("the,{}", plain(r))));
    same(&long("token,layer,experts", plain));
    same(&long("token_id,layer,expert", |r| plain(Row { t: [311, 5, 5, 9000][r.t % 4], ..r })));
    same(&long("token,layer,expert", |r| plain(Row { t: r.t * 7919 % 1000, ..r })));
    same(&wide("token,layer,top_k,experts,e0,e1", |r| {
        format!("{},{},2,8,{},{}", r.t, r.n, r.id, r.other)
    }));
    same(&wide("token,layer,expert,expert.1", |r| format!("{},{}", plain(r), r.other)));
    for name in ["step", "seq"] {
        let counted = long(&format!("{name},token,layer,expert"), |r| {
            format!("{},{}", r.t * LAYERS + r.n, plain(r))
        });
        assert!(notices(&counted).contains("it counts rows"));
    }
    assert_eq!(
        read(&long("seq,layer,expert", plain), None).unwrap().request,
        Some(vec![0; TOKENS])
    );
    refused(&long("token,layer,expert,expert_id", |r| plain(r) + ",1"), "rename one");
}

#[test]
fn a_batch_is_told_from_the_top_k_under_any_name() {
    let line = |Row { t, n, id, .. }| format!("{},{},{n},{id}", t % 2, t / 2);
    let text = sorted("lane,pos,layer,expert", |row| (row.t / 2, row.n), line);
    same(&text);
    assert_eq!(read(&text, None).unwrap().request.unwrap()[..4], [0, 1, 0, 1]);
}

#[test]
fn tokens_may_be_words_and_layers_may_be_modules() {
    let word = |t: usize| ["the", "cat", "the", "the", "7", "sat"][t % 6];
    same(&long("token,layer,expert", |Row { t, n, id, .. }| format!("{},{n},{id}", word(t))));
    let text = long("token,layer,expert", |Row { t, n, id, .. }| format!("{t},h.{n}.mlp,{id}"));
    same(&text);
    refused(&text.replace("h.2.", "mtp.0."), "not named like");
}

#[test]
fn pandas_own_names_for_a_melted_table_are_known() {
    let line = |Row { t, n, k, id, .. }| format!("{t},{n},e{k},{id}");
    same(&sorted("token,layer,variable,value", |row| row.k, line));
}

#[test]
fn top_1_beside_an_unread_column_is_never_silent() {
    let line = |Row { t, n, id, other, .. }| format!("{t},{n},{id},{other}");
    let text = wide("token,layer,expert,other expert", line);
    assert!(read(&text, None).unwrap().notices[0].contains("top-1, without its column"));
    assert!(read(&text, Some(1)).unwrap().notices.is_empty());
}

#[test]
fn the_busiest_experts_of_each_step_are_no_trace() {
    let line = |Row { t, n, k, id, .. }| format!("{t},{n},{id},{}", 40 - 9 * k);
    refused(&long("step,layer,expert,count", line), "table of counts");
    same(&long("step,layer,expert,count", |row| plain(row) + ",1"));
}

#[test]
fn gpus_may_have_tokens_of_their_own_or_copies() {
    let half = |r: Row| format!("{},{}", r.t % 2, plain(Row { t: r.t / 2, ..r }));
    let own = sorted("rank,token,layer,expert", |r| (r.t / 2, r.n), half);
    same(&own);
    assert_eq!(read(&own, None).unwrap().request.unwrap()[..4], [0, 1, 0, 1]);
    let copies =
        wide("gpu,token,layer,e0,e1", |r| format!("0,{0},{1}\n1,{0},{1}", plain(r), r.other));
    assert!(notices(&copies).contains("only the first was read"));
    refused(&long("token,layer,expert", |r| format!("{0}\n{0}", plain(r))), "an expert twice");
}

#[test]
fn a_count_that_starts_again_is_a_new_request() {
    let text = long("token,layer,expert", |r| plain(Row { t: r.t % 10, ..r }));
    same(&text);
    assert_eq!(read(&text, None).unwrap().request, Some([[0; 10], [1; 10]].concat()));
}

#[test]
fn what_only_the_top_k_can_settle_asks_for_it() {
    let melted = sorted("token,layer,expert", |r| r.k, plain);
    let by_layer = sorted("layer,expert", |r| r.n, |r| format!("{},{}", r.n, r.id));
    let batches =
        sorted("step,layer,expert", |r| (r.t / 4, r.n), |r| plain(Row { t: r.t / 4, ..r }));
    for text in [&melted, &by_layer, &batches] {
        assert!(matches!(read(text, None), Err(TableError::NeedsTopK { .. })), "{text}");
        assert_eq!(read(text, Some(2)).unwrap().experts, ids());
    }
    assert_eq!(read(&melted, Some(1)).unwrap().prefill.len(), 2 * TOKENS);
    assert_eq!(read(&reference(), Some(1)).unwrap().top_k, 2);
}

#[test]
fn numbers_and_lists_are_read_as_programs_write_them() {
    same(&long("# token,layer,expert", |r| {
        format!("{:e} {:e} {:e}", r.t as f64, r.n as f64, f64::from(r.id))
    }));
    same(&long("# token layer expert", |r| {
        format!("{}.000000  {}.000000 {}.000000", r.t, r.n, r.id)
    }));
    same(&long("token;layer;expert", |r| format!("{},00;{},0;tensor({})", r.t, r.n, r.id)));
    let lists = [
        "[A, B]",
        "\"[A, B]\"",
        " \"[A, B]\"",
        "(A, B)",
        "A|B",
        "[A B]",
        "[[A,B]]",
        "tensor([A, B], device='cuda:0')",
        "[np.int64(A), np.int64(B)]",
    ];
    for list in lists {
        let cell = |r: Row| list.replace('A', &r.id.to_string()).replace('B', &r.other.to_string());
        same(&wide("token,layer,topk_ids,weights", |r| {
            format!("{},{},{},[0.5, 0.5]", r.t, r.n, cell(r))
        }));
        same(&wide("expert,token,layer", |r| format!("{},{},{}", cell(r), r.t, r.n)));
    }
    same(&wide("token,layer,experts", |r| format!("{},{}", plain(r), r.other)));
    refused(
        &wide("token,layer,expert", |r| format!("{},{}", plain(r), r.other)),
        "line 2: it has 4 cells for 3",
    );
    refused(
        &wide("token,layer,experts,weight", |r| format!("{},{},0.5", plain(r), r.other)),
        "5 cells for 4",
    );
    refused(
        "layer,experts\r\n0,1\r\n\r\n0,\"[[1,2],[3,4]]\"\r\n",
        "line 4: '[[1,2],[3,4]]' is not one list",
    );
}

#[test]
fn text_in_a_row_hides_no_other_row() {
    for text in ["\"", "\"\n\"", "\"a,\"\"b\"", "#", "\"x", "["] {
        let text_of = |r: Row| if r.t % 4 == 1 { text } else { "the" };
        same(&long("token,layer,expert,text", |r| format!("{},{}", plain(r), text_of(r))));
        same(&long("text,token,layer,expert", |r| format!("{},{}", text_of(r), plain(r))));
    }
    same(&long("request,token,layer,expert", |r| {
        format!("{},{}", ["chat", "# Sum up"][r.t / 10], plain(r))
    }));
}

#[test]
fn lines_that_are_no_rows_are_skipped_and_counted() {
    for above in [
        "[INFO] dump of layer and expert ids",
        "{\"num_experts\": 8}",
        "By layer, expert",
        "data: run 3",
    ] {
        same(&format!("{above}\n{}", reference()));
    }
    let (start, end) = (
        reference()[..reference().find("\n7,").unwrap()].to_owned(),
        reference().split_off(reference().find("\n7,").unwrap()),
    );
    same(&format!("{start}\n,,\n\n\u{feff}Token,Layer,Expert{end}"));
    let noisy = format!("{start}\n[INFO] layer and expert 3 done\n#7,0,1{end}```\n");
    assert_eq!(notices(&noisy), "skipped 3 lines that are not rows, the first at line 44");
    refused(
        &format!("{start}\nlayer,token,expert{end}"),
        "line 44: it is a header with other columns",
    );
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_tokens() {
    let lists =
        wide("token,layer,experts", |r| format!("{},{},\"[{}, {}]\"", r.t, r.n, r.id, r.other));
    for text in [reference(), lists, long("layer,expert", |r| format!("{},{}", r.n, r.id))] {
        let mut silent = 0;
        for end in text.len() / 2..text.len() {
            let table = read(&text[..end], None).unwrap();
            assert!(
                ids().starts_with(&table.experts) && table.prefill.len() >= 9,
                "{}",
                &text[..end]
            );
            silent += usize::from(table.notices.is_empty());
        }
        // Only a cut next to a token's last line end cannot be seen.
        assert!(silent <= 3 * (TOKENS / 2 + 1), "{silent}");
    }
}

#[test]
fn a_missing_or_doubled_row_is_never_silent() {
    let unlabelled = wide("layer,e0,e1", |r| format!("{},{},{}", r.n, r.id, r.other));
    let labelled = wide("token,layer,e0,e1", |r| format!("{},{}", plain(r), r.other));
    let restarts = long("token,layer,expert", |r| plain(Row { t: r.t % 10, ..r }));
    for text in [reference(), unlabelled, labelled, restarts] {
        let lines: Vec<_> = text.lines().collect();
        for at in 1..lines.len() {
            for times in [0, 2] {
                let changed =
                    [&lines[..at], &vec![lines[at]; times], &lines[at + 1..]].concat().join("\n");
                let Ok(table) = read(&changed, None) else { continue };
                // A doubled row at the very end looks like the start of another token.
                let is_right = table
                    .experts
                    .iter()
                    .zip(ids())
                    .take(2 * TOKENS * LAYERS - 1)
                    .all(|(&id, right)| id == right || id == -1);
                assert!(is_right && !table.notices.is_empty(), "{changed}\n{:?}", table.notices);
            }
        }
    }
}

#[test]
fn counts_scores_and_flags_are_no_trace() {
    let table = |header: &str, steps: usize, line: fn(usize, usize, usize) -> String| {
        let mut text = format!("{header}\n");
        for at in 0..steps * 24 {
            writeln!(text, "{}", line(at / 24, at / 8 % 3, at % 8)).unwrap();
        }
        text
    };
    refused(&table("layer,expert,n", 1, |_, n, e| format!("{n},{e},9")), "table of counts");
    refused("layer,e0,e1,e2,e3\n0,7,1,2,3\n1,4,5,6,7\n", "table of counts");
    refused(
        &table("step,layer,expert,count", 5, |s, n, e| format!("{s},{n},{e},9")),
        "counts or scores",
    );
    let flags = |r: Row| {
        (0..8)
            .map(|e| u8::from(e == r.id || e == r.other).to_string())
            .collect::<Vec<_>>()
            .join(",")
    };
    refused(
        &wide("token,layer,e0,e1,e2,e3,e4,e5,e6,e7", |r| format!("{},{},{}", r.t, r.n, flags(r))),
        "counts or flags",
    );
}

#[test]
fn no_mutation_panics() {
    let mut random = fastrand::Rng::with_seed(2);
    let texts = [
        long("request,step,pos,token,layer,rank,phase,expert", |r| {
            format!("a,{0},{0},7,{1},{2},1,{3}", r.t, r.n, r.k, r.id)
        }),
        wide("gpu token layer experts é", |r| {
            format!("0 {} {} [{}, {}] \"é\"", r.t, r.n, r.id, r.other)
        }),
    ];
    let mut outcomes = [0; 2];
    for round in 0..1500 {
        let mut bytes = texts[round % 2].as_bytes()[..400].to_vec();
        for _ in 0..random.usize(1..4) {
            bytes[random.usize(..400)] = *random.choice(b"\0\xff\"[](-,9 \n\r#e.").unwrap();
        }
        let options = TableOptions { top_k: Some(random.usize(..4)), ..TableOptions::default() };
        outcomes[usize::from(Table::read(&bytes, options).is_ok())] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 30), "{outcomes:?}");
}
