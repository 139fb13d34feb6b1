# Combine the scores in a data frame, which has a column `id` and one for each predictor.
suel_fit <- function(scores, ...) {
  table <- tempfile(fileext = ".csv")
  out <- tempfile()
  write.csv(scores, table, row.names = FALSE)
  if (system2("suel", shQuote(c("fit", table, "-o", out, ...))) != 0) stop("suel fit failed")
  list(
    scores = read.csv(file.path(out, "scores.csv"), colClasses = c(id = "character")),
    predictors = read.csv(file.path(out, "predictors.csv")),
    report = file.path(out, "report.html")
  )
}

risk <- rnorm(500)
scores <- data.frame(id = paste0("gene", 1:500), tool = replicate(5, risk + rnorm(500)))
print(head(suel_fit(scores, "--higher", "tool*")$scores))
