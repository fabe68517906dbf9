//! Pictures of results, as SVG.

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result, ensure};
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::{
    Options,
    all_pairs::Matrix,
    outcome::Outcome,
    units::{self, Unit},
};

const FONT: &str = "sans-serif";
const PANEL: (u32, u32) = (820, 380);
/// These can be told apart with any colour vision.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];
const GRID: RGBColor = RGBColor(225, 225, 225);

/// It is opened before anything is measured, so that a bad path wastes no run.
pub(super) struct File(std::fs::File, PathBuf);

impl File {
    pub(super) fn open(options: &Options) -> Result<Option<Self>> {
        let Some(path) = &options.output.plot else { return Ok(None) };
        ensure!(
            path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg")),
            "--plot writes SVG, so name a file that ends in .svg"
        );
        let file = std::fs::File::options().create(true).append(true).open(path);
        Ok(Some(Self(
            file.with_context(|| format!("cannot write {}", path.display()))?,
            path.clone(),
        )))
    }

    pub(super) fn write(mut self, picture: &str) -> Result<()> {
        let written = self.0.set_len(0).and_then(|()| self.0.write_all(picture.as_bytes()));
        written.with_context(|| format!("cannot write {}", self.1.display()))
    }
}

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

fn draw(size: (u32, u32), paint: impl FnOnce(&Area<'_>) -> Result<()>) -> Result<String> {
    let mut picture = String::new();
    {
        let area = SVGBackend::with_string(&mut picture, size).into_drawing_area();
        area.fill(&WHITE)?;
        paint(&area)?;
        area.present()?;
    }
    Ok(picture)
}

/// A panel for each unit, with a curve for each test.
pub(super) fn curves(outcomes: &[Outcome]) -> Result<String> {
    let key = |outcome: &Outcome| (outcome.unit(), outcome.case.test.takes_depth());
    let kinds = [
        (Unit::Time, false),
        (Unit::Time, true),
        (Unit::Bandwidth, false),
        (Unit::Rate, false),
        (Unit::Share, false),
    ];
    let panels =
        kinds.map(|kind| Vec::from_iter(outcomes.iter().filter(|outcome| key(outcome) == kind)));
    let panels = Vec::from_iter(panels.into_iter().filter(|panel| !panel.is_empty()));
    draw((PANEL.0, PANEL.1 * panels.len() as u32), |area| {
        area.split_evenly((panels.len(), 1))
            .iter()
            .zip(&panels)
            .try_for_each(|(area, outcomes)| panel(area, outcomes))
    })
}

/// Sizes go by powers of two, and times by powers of ten.
fn panel(area: &Area<'_>, outcomes: &[&Outcome]) -> Result<()> {
    let first = outcomes[0];
    let unit = outcomes[0].unit();
    let is_time = unit == Unit::Time;
    let height = |value: f64| if is_time { value.max(1.0).log10() } else { value };
    let across = |outcome: &Outcome| (outcome.case.arg as f64).max(0.5).log2();
    let span = |values: Vec<f64>| {
        values
            .into_iter()
            .fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)))
    };
    let tails = outcomes.iter().filter_map(|outcome| Some(outcome.spread?.p99));
    let (low, high) =
        span(outcomes.iter().map(|outcome| outcome.value).chain(tails).map(height).collect());
    let (left, right) = span(outcomes.iter().map(|outcome| across(outcome)).collect());
    let vertical = if is_time {
        low.floor()..high.ceil().max(low.floor() + 1.0)
    } else {
        0.0..(1.1 * high).max(1e-9)
    };
    let decades = (vertical.end - vertical.start) as usize;
    let what = match unit {
        Unit::Time => "Latency",
        Unit::Bandwidth => "Bandwidth",
        Unit::Rate => "Message rate",
        Unit::Share => "Overlap",
    };
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{what} over {} on {}", first.provider, first.device), (FONT, 22))
        .margin(14)
        .margin_right(30)
        .x_label_area_size(44)
        .y_label_area_size(80)
        .build_cartesian_2d(left.floor() - 0.5..right.ceil() + 0.5, vertical)?;
    let takes_depth = first.case.test.takes_depth();
    let size = |&power: &f64| match power.exp2() as usize {
        _ if power.fract() != 0.0 => String::new(),
        depth if takes_depth => depth.to_string(),
        bytes => units::show_size(bytes),
    };
    let value = |&at: &f64| match (at % 3.0, ["ns", "µs", "ms", "s"].get(at as usize / 3)) {
        (power, Some(symbol)) if is_time => format!("{:.0} {symbol}", 10f64.powf(power)),
        _ => format!("{} {}", (at * 1e6).round() / 1e6, unit.symbol()),
    };
    chart
        .configure_mesh()
        .x_labels(13)
        .y_labels(if is_time { decades + 1 } else { 8 })
        .x_label_formatter(&size)
        .y_label_formatter(&value)
        .x_desc(if takes_depth { "queue depth" } else { "message size" })
        .label_style((FONT, 15))
        .bold_line_style(GRID)
        .max_light_lines(0)
        .draw()?;
    let name = |outcome: &Outcome| {
        format!("{}, {}", units::name(outcome.case.test), units::name(outcome.case.memory))
    };
    let mut names = Vec::from_iter(outcomes.iter().map(|outcome| name(outcome)));
    names.sort_unstable();
    names.dedup();
    for (label, colour) in names.into_iter().zip(COLOURS.into_iter().cycle()) {
        let mut own = Vec::from_iter(outcomes.iter().filter(|outcome| name(outcome) == label));
        own.sort_by_key(|outcome| outcome.case.arg);
        let tail = Vec::from_iter(
            own.iter().filter_map(|outcome| Some((across(outcome), height(outcome.spread?.p99)))),
        );
        let points = own.iter().map(|outcome| (across(outcome), height(outcome.value)));
        let key = |style: ShapeStyle| move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        let bold = colour.filled().stroke_width(2);
        let faint = colour.mix(0.4).stroke_width(1);
        chart
            .draw_series(LineSeries::new(points, bold).point_size(3))?
            .label(&label)
            .legend(key(bold));
        if !tail.is_empty() {
            chart
                .draw_series(LineSeries::new(tail, faint))?
                .label(format!("{label}, p99"))
                .legend(key(faint));
        }
    }
    let corner = if unit == Unit::Rate {
        SeriesLabelPosition::UpperRight
    } else {
        SeriesLabelPosition::UpperLeft
    };
    Ok(chart
        .configure_series_labels()
        .position(corner)
        .label_font((FONT, 15))
        .background_style(WHITE.mix(0.85))
        .draw()?)
}

/// Pale is the best pair, and dark red the worst, or twice as bad as the best if that is worse.
pub(super) fn heat_map(matrix: &Matrix, title: &str) -> Result<String> {
    let count = matrix.hosts.len();
    let unit = matrix.unit;
    let pairs =
        || (0..count).flat_map(|a| (0..count).filter_map(move |b| Some((a, b, matrix.get(a, b)?))));
    let order = |a: &f64, b: &f64| unit.badness(*a, *b).total_cmp(&1.0);
    let best = pairs().map(|pair| pair.2).min_by(order);
    let worst = pairs().map(|pair| pair.2).max_by(order);
    let (best, worst) = best.zip(worst).context("there is no pair")?;
    let range = unit.badness(worst, best).max(2.0);
    let colour = |share: f64| {
        let blend = |from: f64, to: f64| (from + (to - from) * share) as u8;
        RGBColor(blend(255.0, 150.0), blend(240.0, 10.0), blend(215.0, 20.0))
    };
    let cell = (900 / count).clamp(2, 72) as i32;
    let longest = matrix.hosts.iter().map(|host| host.chars().count()).max();
    let margin = 24 + 8 * longest.unwrap_or(0) as i32;
    let side = cell * count as i32;
    let top = 50;
    let width = (margin + side + 140).max(40 + 9 * title.chars().count() as i32);
    draw((width as u32, (top + side + margin) as u32), |area| {
        let text = |size: u32, colour: &RGBColor, across| {
            (FONT, size).into_font().color(colour).pos(Pos::new(across, VPos::Center))
        };
        area.draw_text(title, &text(20, &BLACK, HPos::Left), (20, 24))?;
        for (a, b, value) in pairs() {
            let x = margin + cell * b as i32;
            let y = top + cell * a as i32;
            let share = unit.badness(value, best).ln() / range.ln();
            let gap = i32::from(cell > 8);
            area.draw(&Rectangle::new(
                [(x, y), (x + cell - gap, y + cell - gap)],
                colour(share).filled(),
            ))?;
            if cell >= 56 {
                let ink = if share > 0.55 { WHITE } else { BLACK };
                area.draw_text(
                    &unit.show(value),
                    &text(15, &ink, HPos::Center),
                    (x + cell / 2, y + cell / 2),
                )?;
            }
        }
        let outliers = Vec::from_iter(matrix.outliers().into_iter().map(|outlier| outlier.host));
        for (at, host) in
            matrix.hosts.iter().enumerate().filter(|(at, _)| cell >= 12 || outliers.contains(at))
        {
            let ink = if outliers.contains(&at) { colour(1.0) } else { BLACK };
            let middle = cell * at as i32 + cell / 2;
            area.draw_text(host, &text(15, &ink, HPos::Right), (margin - 8, top + middle))?;
            area.draw_text(
                host,
                &text(15, &ink, HPos::Left).transform(FontTransform::Rotate90),
                (margin + middle, top + side + 8),
            )?;
        }
        let x = margin + side + 20;
        let steps = side.min(200);
        for step in 0..steps {
            let shade = colour(1.0 - f64::from(step) / f64::from(steps));
            area.draw(&Rectangle::new(
                [(x, top + step), (x + 16, top + step + 2)],
                shade.filled(),
            ))?;
        }
        let darkest = if unit == Unit::Time { best * range } else { best / range };
        area.draw_text(&unit.show(darkest), &text(15, &BLACK, HPos::Left), (x + 22, top + 6))?;
        Ok(area.draw_text(
            &unit.show(best),
            &text(15, &BLACK, HPos::Left),
            (x + 22, top + steps - 6),
        )?)
    })
}
